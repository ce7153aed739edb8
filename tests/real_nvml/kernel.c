/* A stand-in for the kernel side of NVIDIA's driver, so that the real libnvidia-ml runs with no GPU.
 *
 * Preload it. It shows three GPUs and answers most requests with zeros. Trust it for what the library opens,
 * how it delivers events and how it maps errors, and not for a GPU's data. The request numbers and layouts
 * are those of the public headers in NVIDIA/open-gpu-kernel-modules.
 *
 * A test changes the GPUs through the shared file FAKE_KERNEL_STATE, which conftest.py lays out. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

typedef uint32_t u32;
enum { GPUS = 3, CONTROL_MINOR = 255, MOST = 256 };
enum { WELL, LOST, HANGS, CRASHES, UNOPENABLE, REMAP_FAILED, JOINING_FABRIC };
static volatile struct { int gpus[GPUS], xid_count; struct { int gpu, xid; } xids[MOST]; } *state;

__attribute__((constructor)) static void map_state(void) {
  int fd = syscall(SYS_openat, AT_FDCWD, getenv("FAKE_KERNEL_STATE"), O_RDONLY);
  state = mmap(0, sizeof *state, PROT_READ, MAP_SHARED, fd, 0);
  close(fd);
}

/* Device files. Each is a memfd with the device's name, so /proc shows who has a GPU open. */
static int minor_of(const char *path) {
  int minor;
  if (!strcmp(path, "/dev/nvidiactl")) return CONTROL_MINOR;
  return sscanf(path, "/dev/nvidia%d", &minor) == 1 && minor < GPUS ? minor : -1;
}
int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int minor = minor_of(path), mode = va_arg(rest, int);
  va_end(rest);
  if (minor < 0) return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
  if (minor < GPUS && state->gpus[minor] == UNOPENABLE) return errno = EIO, -1;
  return memfd_create(path, MFD_CLOEXEC);
}
int open64(const char *, int, ...) __attribute__((alias("open")));
int __xstat(int version, const char *path, struct stat *out) {
  int minor = minor_of(path);
  if (minor < 0) return syscall(SYS_newfstatat, AT_FDCWD, path, out, 0);
  *out = (struct stat){.st_mode = S_IFCHR | 0666, .st_rdev = makedev(195, minor)};
  return 0;
}
int __xstat64(int, const char *, struct stat *) __attribute__((alias("__xstat")));

/* Objects that the library has allocated, and the XIDs that wait for it. */
enum { DEVICE_CLASS = 0x80, SUBDEVICE_CLASS = 0x2080, EVENT_CLASS = 0x05, OS_EVENT_CLASS = 0x79, XID_NOTIFIER = 37 };
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct { u32 handle; int gpu; } objects[16 * MOST];
static struct { u32 handle; int fd; } listeners[GPUS];
static struct { int gpu, xid; } queue[MOST];
static int object_count, queued, delivered, attached;

static int gpu_of(u32 handle) {
  for (int n = object_count - 1; n >= 0; n--) if (objects[n].handle == handle) return objects[n].gpu;
  return -1;
}
static void *raise_xids(void *first) {
  for (int seen = (intptr_t)first;; usleep(10000))
    for (; seen < state->xid_count; seen++) {
      int gpu = state->xids[seen].gpu;
      pthread_mutex_lock(&lock);
      if (listeners[gpu].handle) {
        queue[queued].gpu = gpu, queue[queued++].xid = state->xids[seen].xid;
        eventfd_write(listeners[gpu].fd, 1);
      }
      pthread_mutex_unlock(&lock);
    }
}

typedef struct { u32 client, parent, handle, class; u32 *data; } Allocation;
static void allocate(Allocation *request) {
  static u32 last_handle = 0xc1d00000;
  static pthread_t raiser;
  if (!request->handle) request->handle = ++last_handle;
  if (request->class == DEVICE_CLASS || request->class == SUBDEVICE_CLASS) {
    objects[object_count].gpu = request->class == DEVICE_CLASS ? (int)request->data[0] : gpu_of(request->parent);
    objects[object_count++].handle = request->handle;
  }
  if ((request->class == EVENT_CLASS || request->class == OS_EVENT_CLASS) && (request->data[3] & 0xffff) == XID_NOTIFIER) {
    int gpu = gpu_of(request->parent);
    listeners[gpu].handle = request->handle, listeners[gpu].fd = request->data[4];
    if (!raiser) pthread_create(&raiser, 0, raise_xids, (void *)(intptr_t)state->xid_count);
  }
}

enum { STATUS_GPU_IS_LOST = 0x0f, STATUS_NO_EVENT = 0x59 };
typedef struct { struct { u32 handle, notifier, info, instance; } *event; u32 more, status; } EventRequest;
static void next_event(int fd, EventRequest *request) {
  eventfd_t count;
  request->status = delivered < queued ? 0 : STATUS_NO_EVENT;
  if (request->status) return;
  eventfd_read(fd, &count);
  request->event->handle = listeners[queue[delivered].gpu].handle;
  request->event->notifier = XID_NOTIFIER;
  request->event->info = queue[delivered++].xid;
  request->event->instance = 0xffff;
  request->more = delivered < queued;
}

/* Control requests, by their NV0000_CTRL_CMD_* and NV2080_CTRL_CMD_* numbers. */
enum {
  GET_FABRIC_STATUS = 0x136, GET_ATTACHED_IDS = 0x201, GET_ID_INFO = 0x202, GET_ID_INFO_V2 = 0x205,
  GET_PROBED_IDS = 0x214, ATTACH_IDS = 0x215, GET_PCI_INFO = 0x21b, GET_UUID_FROM_GPU_ID = 0x275,
  GET_NAME_STRING = 0x20800110, GET_GID_INFO = 0x2080014a, GET_ARCH_INFO = 0x20801701, BUS_GET_PCI_INFO = 0x20801801,
  GET_FABRIC_PROBE_INFO = 0x208001a3, FB_GET_REMAPPED_ROWS = 0x20801344,
};
enum { ALL_IDS = 0xffff, BINARY_UUID = 2, PROBE_IN_PROGRESS = 2, REMAP_FAILURE_FLAG = 2 };
#define ID(gpu) (0x100 * ((gpu) + 1))
#define GPU(id) ((int)(id) / 0x100 - 1)
static u32 write_uuid(u32 *out, u32 flags, int gpu) {
  if (flags & BINARY_UUID) return memset(out, gpu + 1, 16), 16;
  return sprintf((char *)out, "GPU-%08x-2222-3333-4444-555555555555", gpu) + 1;
}
typedef struct { u32 client, handle, command, flags; u32 *data; u32 size, status; } Control;
static void control(Control *request) {
  u32 *data = request->data;
  int gpu = gpu_of(request->handle);
  while (gpu >= 0 && state->gpus[gpu] == HANGS) usleep(10000);
  if (gpu >= 0 && state->gpus[gpu] == CRASHES) abort();
  request->status = gpu >= 0 && state->gpus[gpu] == LOST ? STATUS_GPU_IS_LOST : 0;
  if (request->status) return;
  switch (request->command) {
    case GET_PROBED_IDS:
    case GET_ATTACHED_IDS:
      memset(data, 0xff, request->size);
      for (int n = 0; n < GPUS; n++) if (request->command == GET_PROBED_IDS || attached >> n & 1) *data++ = ID(n);
      break;
    case ATTACH_IDS:
      if (data[0] == ALL_IDS) attached = (1 << GPUS) - 1;
      else for (int n = 0; n < 32 && data[n] != ~0u; n++) attached |= 1 << GPU(data[n]);
      break;
    case GET_FABRIC_STATUS: data[0] = 1; break;
    case GET_ID_INFO: data[2] = GPU(data[0]); break;
    case GET_ID_INFO_V2: data[2] = data[6] = GPU(data[0]); break;
    case GET_PCI_INFO: data[1] = 0, data[2] = GPU(data[0]) + 1; break;
    case GET_UUID_FROM_GPU_ID: data[66] = write_uuid(data + 2, data[1], GPU(data[0])); break;
    case GET_GID_INFO: data[2] = write_uuid(data + 3, data[1], gpu); break;
    case GET_NAME_STRING: strcpy((char *)(data + 1), "NVIDIA A100-SXM4-40GB"); break;
    case GET_FABRIC_PROBE_INFO: data[0] = state->gpus[gpu] == JOINING_FABRIC ? PROBE_IN_PROGRESS : 0; break;
    case FB_GET_REMAPPED_ROWS: data[1] = state->gpus[gpu] == REMAP_FAILED ? REMAP_FAILURE_FLAG : 0; break;
    case GET_ARCH_INFO: data[0] = 0x170, data[1] = 0, data[2] = 0xa1; break;
    case BUS_GET_PCI_INFO: data[0] = 0x20b010de, data[1] = 0x134f10de, data[3] = 0x20b0; break;
  }
}

typedef struct {
  uint8_t valid;
  struct { u32 domain; uint8_t bus, slot, function; uint16_t vendor, device; } pci;
  u32 id;
  uint16_t interrupt;
  uint64_t addresses[4];
  u32 minor;
  uint8_t name[10];
} Card;
enum { CONTROL = 0x2a, ALLOCATE = 0x2b, GET_EVENT_DATA = 0x52, CARD_INFO = 200, ALLOCATE_OS_EVENT = 206, CHECK_VERSION = 210 };
int ioctl(int fd, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void *argument = va_arg(rest, void *);
  va_end(rest);
  if (_IOC_TYPE(request) != 'F') return syscall(SYS_ioctl, fd, request, argument);
  if (_IOC_NR(request) == CONTROL) return control(argument), 0; /* it may hang, so it takes no lock */
  pthread_mutex_lock(&lock);
  switch (_IOC_NR(request)) {
    case ALLOCATE: allocate(argument); break;
    case GET_EVENT_DATA: next_event(fd, argument); break;
    case CHECK_VERSION: ((u32 *)argument)[1] = 1; break;
    case CARD_INFO:
      for (int n = 0; n < GPUS; n++)
        ((Card *)argument)[n] = (Card){1, {.bus = n + 1, .vendor = 0x10de, .device = 0x20b0}, ID(n), .minor = n};
      break;
    case ALLOCATE_OS_EVENT: { /* the library polls this descriptor, so it becomes one that can be signalled */
      int signal = eventfd(0, EFD_SEMAPHORE | EFD_NONBLOCK);
      dup2(signal, fd);
      close(signal);
    }
  }
  pthread_mutex_unlock(&lock);
  return 0;
}
