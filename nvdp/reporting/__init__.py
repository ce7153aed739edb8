"""What people and monitoring read: logs, tables, status, labels and metrics."""
