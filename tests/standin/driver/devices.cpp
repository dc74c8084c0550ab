// The driver's devices, contexts and errors.

#include <unistd.h>

#include <cstdio>

#include "driver.h"

Controls standin_controls;

namespace standin {

EXPORT Status cuInit(unsigned) {
    static const pid_t first_user = getpid();
    return first_user != getpid() ? NOT_INITIALIZED : controls.devices > 0 ? SUCCESS : NO_DEVICE;
}

EXPORT Status cuDriverGetVersion(int* version) {
    return *version = controls.driver_version, SUCCESS;
}

EXPORT Status cuGetErrorName(Status status, const char** name) {
#define NAME_OF(known, code) \
    if (status == code) return *name = "CUDA_ERROR_" #known, SUCCESS;
    STATUSES(NAME_OF)
    return INVALID_VALUE;
}

EXPORT Status cuGetErrorString(Status, const char** text) {
    return *text = "the stand-in refuses", SUCCESS;
}
EXPORT Status cuDeviceGetCount(int* count) { return *count = controls.devices, SUCCESS; }
EXPORT Status cuDeviceTotalMem_v2(size_t* bytes, int) {
    return *bytes = controls.memory_bytes, SUCCESS;
}
EXPORT Status cuDeviceGetName(char* name, int room, int) {
    return std::snprintf(name, room, "stand-in"), SUCCESS;
}

EXPORT Status cuDeviceGet(int* device, int ordinal) {
    *device = ordinal;
    return ordinal < controls.devices ? SUCCESS : INVALID_DEVICE;
}

EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int) {
    constexpr int CAPABILITY_MAJOR = 75;
    *value = attribute == CAPABILITY_MAJOR ? controls.capability : 0;
    return SUCCESS;
}

EXPORT Status cuDevicePrimaryCtxRetain(void** context, int) {
    std::lock_guard lock(mutex);
    *context = &mutex;
    return count_object(1);
}

EXPORT Status cuDevicePrimaryCtxRelease_v2(int) {
    std::lock_guard lock(mutex);
    return count_object(-1);
}

EXPORT Status cuCtxPushCurrent_v2(void*) { return ++contexts, SUCCESS; }
EXPORT Status cuCtxPopCurrent_v2(void**) {
    return in_context([] { return --contexts, SUCCESS; });
}
EXPORT Status cuCtxGetCurrent(void** context) {
    return *context = contexts ? &mutex : nullptr, SUCCESS;
}

}  // namespace standin
