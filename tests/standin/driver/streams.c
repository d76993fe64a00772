// Streams and events. All work is done when its call returns, so only standin/races.py can find a missing wait.
#include "standin.h"

#include <pthread.h>

// The latest calls that order work, in a ring that races.py reads. It has the same names, in this order.
enum { RECORD, STREAM_WAITS, HOST_WAITS_FOR_EVENT, HOST_WAITS_FOR_STREAM, HOST_WAITS_FOR_CARD };
enum { RING = 4096 };

typedef struct {
    int kind, card;
    void *stream, *event;
} Call;

Call standin_calls[RING];
int64_t standin_call_count;
static pthread_mutex_t calls_lock = PTHREAD_MUTEX_INITIALIZER;

static int note(int kind, void *stream, void *event) {
    pthread_mutex_lock(&calls_lock);
    standin_calls[standin_call_count % RING] = (Call){kind, current_card, stream, event};
    __sync_add_and_fetch(&standin_call_count, 1);
    pthread_mutex_unlock(&calls_lock);
    return 0;
}

int cudaEventRecord(void *event, void *stream) { return note(RECORD, stream, event); }

int cudaEventRecordWithFlags(void *event, void *stream) { return note(RECORD, stream, event); }

int cudaStreamWaitEvent(void *stream, void *event) { return note(STREAM_WAITS, stream, event); }

int cudaEventSynchronize(void *event) { return note(HOST_WAITS_FOR_EVENT, NULL, event); }

int cudaStreamSynchronize(void *stream) {
    COUNT(waits, 1);
    return note(HOST_WAITS_FOR_STREAM, stream, NULL);
}

int cudaDeviceSynchronize(void) {
    COUNT(waits, 1);
    return note(HOST_WAITS_FOR_CARD, NULL, NULL);
}

int cudaDeviceGetStreamPriorityRange(int *least, int *most) {
    *least = 0;
    *most = -5;
    return 0;
}

int cudaStreamGetPriority(void *stream, int *priority) {
    *priority = 0;
    return 0;
}

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = cudaStreamCaptureStatusNone;
    return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }

MAKES_HANDLE(cudaStreamCreate)
MAKES_HANDLE(cudaStreamCreateWithFlags)
MAKES_HANDLE(cudaStreamCreateWithPriority)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
SETS(cudaEventElapsedTime, float, 1)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventQuery)
