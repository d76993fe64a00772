// Which cards there are, and what they say of themselves. The `run` script describes them in the environment.
#include "standin.h"

#include <dlfcn.h>

Counts standin_counts;
int standin_computing;
__thread int standin_muted;

__thread int current_card;
int has_context[MOST_CARDS];
static __thread int last_error;

enum { CUDA_13 = 13000 };

long setting(const char *variable) {
    const char *text = getenv(variable);
    return text ? atol(text) : 0;
}

int64_t card_bytes(void) { return setting("STANDIN_MIB") << 20; }

int fail(int error) {
    last_error = error;
    return error;
}

static int driver_version(void) { return setting("STANDIN_DRIVER") ? setting("STANDIN_DRIVER") : CUDA_13; }

static int card_count(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return setting("STANDIN_COUNT");
    if (*visible == '\0' || *visible == '-') return 0;
    int count = 1;
    for (; *visible; visible++) count += *visible == ',';
    return count;
}

static int threads_per_multiprocessor(int arch) {
    if (arch == 75) return 1024;
    return arch % 10 ? 1536 : 2048;
}

static int attribute(int which) {
    int arch = setting("STANDIN_ARCH");
    switch (which) {
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY: return 1024;
        case cudaDevAttrMaxGridDimX: return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return setting("STANDIN_SHARED_KIB") << 10;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return (setting("STANDIN_SHARED_KIB") + 1) << 10;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMultiProcessorCount: return setting("STANDIN_SMS");
        case cudaDevAttrMaxThreadsPerMultiProcessor: return threads_per_multiprocessor(arch);
        case cudaDevAttrComputeCapabilityMajor: return arch / 10;
        case cudaDevAttrComputeCapabilityMinor: return arch % 10;
        case cudaDevAttrClockRate:
        case cudaDevAttrMemoryClockRate: return 1500000;
        case cudaDevAttrGlobalMemoryBusWidth: return 4096;
        case cudaDevAttrL2CacheSize: return 40 << 20;
        default: return 0;
    }
}

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int card) {
    *out = (struct cudaDeviceProp){
        .totalGlobalMem = card_bytes(),
        .major = attribute(cudaDevAttrComputeCapabilityMajor),
        .minor = attribute(cudaDevAttrComputeCapabilityMinor),
        .warpSize = attribute(cudaDevAttrWarpSize),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
        .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
        .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .maxBlocksPerMultiProcessor = 16,
        .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
        .pciBusID = card,
    };
    out->uuid.bytes[15] = card;
    snprintf(out->name, sizeof out->name, "Stand-in %s", getenv("STANDIN_NAME"));
    return 0;
}

int cudaGetDeviceCount(int *out) {
    *out = 0;
    if (driver_version() < CUDA_13) return fail(cudaErrorInsufficientDriver);
    *out = card_count();
    return *out ? 0 : fail(cudaErrorNoDevice);
}

int cudaSetDevice(int card) {
    if (card >= card_count()) return fail(cudaErrorInvalidDevice);
    current_card = card;
    has_context[card] = 1;
    return 0;
}

int cudaDeviceGetAttribute(int *out, int which) {
    *out = attribute(which);
    return 0;
}

int cuDeviceGetAttribute(int *out, int which) { return cudaDeviceGetAttribute(out, which); }

int cuDeviceGet(int *out, int card) {
    *out = card;
    return 0;
}

int cuDevicePrimaryCtxGetState(int card, unsigned *flags, int *active) {
    *flags = 0;
    *active = has_context[card];
    return 0;
}

SETS(cudaGetDevice, int, current_card)
SETS(cuCtxGetDevice, int, current_card)
SETS(cuDeviceGetCount, int, card_count())
SETS(cudaDriverGetVersion, int, driver_version())
SETS(cuDriverGetVersion, int, driver_version())
SETS(cudaRuntimeGetVersion, int, CUDA_13)
SETS(cudaDeviceCanAccessPeer, int, 1)
SETS(cuCtxGetCurrent, void *, &standin_counts)
SETS(cuCtxGetLimit, size_t, 1 << 30)
MAKES_HANDLE(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cudaDeviceEnablePeerAccess)

// NVML, as far as torch's allocator asks it.

int nvmlDeviceGetComputeRunningProcesses(void *card, unsigned *count) {
    *count = 0;
    return 0;
}

SETS(nvmlSystemGetCudaDriverVersion_v2, int, driver_version())
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)
SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType)
SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)

// Errors, and finding functions by name.

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

int cuGetErrorString(int error, const char **text) {
    *text = "stand-in driver error";
    return 0;
}

static int unsupported(void) { return cudaErrorNotSupported; }

// NVRTC, which builds ops such as exp2 at their first call, asks for the driver's cache and can do without it.
int cuGetExportTable(void) { return unsupported(); }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status) {
    Dl_info self;
    dladdr(&standin_counts, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    if (!*function) *function = unsupported;
    if (status) *status = 0;
    return 0;
}
