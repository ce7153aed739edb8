"""Everything that talks to the kubelet: servers, registration and its records of who holds what."""
