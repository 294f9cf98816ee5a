// Stands in for NVIDIA's driver: three GPUs that draw 100, 200 and 300 W. The file gpu-N.pid names
// the process that runs on GPU N. A device's handle is its number plus one.

#include <stdint.h>
#include <stdio.h>
#include <time.h>

typedef struct {
  unsigned pid;
  unsigned long long memory;
  unsigned gpu_instance, compute_instance;
} process_info;

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7 };

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = 3;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned number, uintptr_t *device) {
  *device = number + 1;
  return SUCCESS;
}

int nvmlDeviceGetUUID(uintptr_t device, char *uuid, unsigned size) {
  snprintf(uuid, size, "GPU-%08x", (unsigned)device);
  return SUCCESS;
}

int nvmlDeviceGetTotalEnergyConsumption(uintptr_t device, unsigned long long *millijoules) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *millijoules = 100 * device * (now.tv_sec * 1000ull + now.tv_nsec / 1000000);
  return SUCCESS;
}

// The averaged reading, which must not be used while there is a counter.
int nvmlDeviceGetPowerUsage(uintptr_t device, unsigned *milliwatts) {
  *milliwatts = 7000;
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t device, unsigned *count, process_info *infos) {
  char name[32];
  snprintf(name, sizeof name, "gpu-%u.pid", (unsigned)device - 1);
  FILE *file = fopen(name, "r");
  unsigned pid, room = *count;
  *count = file && fscanf(file, "%u", &pid) == 1;
  if (file) fclose(file);

  if (*count > room) return INSUFFICIENT_SIZE;
  if (*count) infos[0] = (process_info){pid, 0, -1u, -1u};
  return SUCCESS;
}
