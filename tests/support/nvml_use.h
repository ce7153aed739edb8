/* What runs on one GPU of the stand-in library. nvml_use.py lays it out and changes it. */
enum { MOST_USERS = 16 };
typedef struct { int pid, mib, percent, decoder_percent, kind, slot; } User; /* a slot of -1: no MIG */
typedef struct {
  int clock_events, milliwatts, has_gpm, is_before_volta;
  int mps_server; /* its PID */
  int sickness;   /* HANGS or CRASHES, in the call for the processes' work alone */
  User users[MOST_USERS];
} Use;
#define EACH_USER(g, user) for (User *user = (g)->use.users; user < (g)->use.users + MOST_USERS; user++) if (user->pid)
