/* The stand-in library's answers on what a GPU and its processes use. nvml.c includes this file. */

/* Adds to a list of processes. A GPU in MIG mode lists those of all its instances. */
static Status list_users(Gpu *g, int slot, int kind, u32 room, u32 *n, nvmlProcessInfo_t *out) {
  if (kind == MPS && g->use.is_before_volta) return UNSUPPORTED;
  EACH_USER(g, user) {
    if (user->kind != kind || (slot >= 0 && user->slot != slot)) continue;
    if (*n < room) out[*n] = (nvmlProcessInfo_t){user->pid, (u64)user->mib << 20, user->slot < 0 ? ~0 : user->slot + 1};
    ++*n;
  }
  return *n > room ? NVML_ERROR_INSUFFICIENT_SIZE : OK;
}
static u64 used_bytes(Gpu *g, int slot) {
  u64 mib = 0;
  EACH_USER(g, user) mib += slot < 0 || user->slot == slot ? user->mib : 0;
  return mib << 20;
}
static u32 percent_of(Gpu *g, int slot) {
  u32 percent = 0;
  EACH_USER(g, user) percent += user->slot == slot ? user->percent : 0;
  return percent > 100 ? 100 : percent;
}

Status nvmlDeviceGetPowerUsage(Device h, u32 *out) { GPU(h); return (*out = g->use.milliwatts) ? OK : UNSUPPORTED; }
Status nvmlDeviceGetCurrentClocksEventReasons(Device h, u64 *out) { GPU(h); *out = g->use.clock_events; return OK; }
Status nvmlDeviceGetUtilizationRates(Device h, nvmlUtilization_t *out) {
  GPU(h);
  *out = (nvmlUtilization_t){.gpu = percent_of(g, -1)};
  return g->mig_on ? UNSUPPORTED : OK;
}
/* An idle process has no sample, no sample at all is NOT_FOUND, and MPS clients' work is their server's. */
Status nvmlDeviceGetProcessUtilization(Device h, nvmlProcessUtilizationSample_t *out, u32 *n, u64 since) {
  GPU(h);
  wait_while(&g->use.sickness, HANGS);
  if (g->use.sickness == CRASHES) abort();
  if (g->mig_on) return UNSUPPORTED;
  if (!out || *n <= MOST_USERS) return *n = 100, NVML_ERROR_INSUFFICIENT_SIZE;
  u64 now = (time(0) + 1) * 1000000ull;
  u32 of_clients = 0;
  *n = 0;
  EACH_USER(g, user) {
    if (user->kind == MPS) of_clients += user->percent;
    else if (user->percent || user->decoder_percent)
      out[(*n)++] = (nvmlProcessUtilizationSample_t){user->pid, now, user->percent, .decUtil = user->decoder_percent};
  }
  if (of_clients) out[(*n)++] = (nvmlProcessUtilizationSample_t){g->use.mps_server, now, of_clients};
  return *n && since < now ? OK : NOT_FOUND;
}

struct nvmlGpmSample_st { int is_taken; u32 percent; };
Status nvmlGpmQueryDeviceSupport(Device h, nvmlGpmSupport_t *out) { GPU(h); out->isSupportedDevice = g->use.has_gpm; return OK; }
Status nvmlGpmSampleAlloc(nvmlGpmSample_t *out) { *out = calloc(1, sizeof **out); return OK; }
Status nvmlGpmSampleFree(nvmlGpmSample_t sample) { free(sample); return OK; }
Status nvmlGpmMigSampleGet(Device h, u32 instance, nvmlGpmSample_t out) {
  GPU(h);
  if (!g->use.has_gpm) return UNSUPPORTED;
  if (SLOT(h) >= 0 || instance - 1 >= 7 || !g->instances[instance - 1].live) return INVALID;
  *out = (struct nvmlGpmSample_st){1, percent_of(g, instance - 1)};
  return OK;
}
Status nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *query) {
  if (query->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  if (!query->sample1->is_taken || !query->sample2->is_taken) return INVALID;
  for (nvmlGpmMetric_t *metric = query->metrics; metric < query->metrics + query->numMetrics; metric++) {
    metric->nvmlReturn = metric->metricId == NVML_GPM_METRIC_GRAPHICS_UTIL ? OK : UNSUPPORTED;
    metric->value = metric->nvmlReturn ? 0 : query->sample2->percent;
  }
  return OK;
}
