// Preloaded, this asks a test before each file system call below one folder whether it may succeed.

#include <dlfcn.h>
#include <sys/syscall.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

// The headers that declare the calls below would clash with their plain signatures here.
extern "C" long syscall(long, ...);
extern "C" int dirfd(void*);

namespace {

enum Verdict { kServe, kRefuse, kLoseReply };

char root[4096];
int (*judge)(const char* operation, const char* path);
bool has_locks = true;

bool is_watched(const char* path) { return judge && !strncmp(path, root, strlen(root)); }

struct PathOf {
    char text[4096] = {};

    explicit PathOf(int descriptor) {
        char link[32];
        snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
        if (judge) syscall(SYS_readlinkat, -1, link, text, sizeof text - 1);
    }
};

// Only a call that changes something can lose its reply; any other is just refused.
template <class Result, class... Arguments>
Result forward(const char* symbol, const char* operation, const char* path, Result failure,
               Arguments... arguments) {
    auto call = reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, symbol));
    int before = errno, verdict = is_watched(path) ? judge(operation, path + strlen(root)) : kServe;
    errno = before;
    if (verdict == kServe) return call(arguments...);
    if (verdict == kLoseReply && strstr("write sync rename remove", operation)) call(arguments...);
    errno = EIO;
    return failure;
}

}  // namespace

extern "C" {

void watch_calls(const char* folder, decltype(judge) new_judge, int with_locks) {
    snprintf(root, sizeof root, "%s/", folder);
    judge = new_judge;
    has_locks = with_locks;
}

int open64(const char* path, int flags, unsigned mode) {
    return forward("open64", "open", path, -1, path, flags, mode);
}

long read(int file, void* bytes, size_t count) {
    return forward("read", "read", PathOf(file).text, -1L, file, bytes, count);
}

long write(int file, const void* bytes, size_t count) {
    return forward("write", "write", PathOf(file).text, -1L, file, bytes, count);
}

int fsync(int file) { return forward("fsync", "sync", PathOf(file).text, -1, file); }

int rename(const char* from, const char* to) noexcept {
    return forward("rename", "rename", to, -1, from, to);
}

int unlink(const char* path) { return forward("unlink", "remove", path, -1, path); }

int mkdir(const char* path, unsigned mode) {
    return forward("mkdir", "write", path, -1, path, mode);
}

int stat64(const char* path, void* facts) {
    return forward("stat64", "stat", path, -1, path, facts);
}

int statx(int folder, const char* path, int flags, unsigned mask, void* facts) {
    return forward("statx", "stat", path ? path : "", -1, folder, path, flags, mask, facts);
}

void* opendir(const char* path) { return forward<void*>("opendir", "list", path, nullptr, path); }

void* readdir64(void* folder) {
    return forward<void*>("readdir64", "list", PathOf(dirfd(folder)).text, nullptr, folder);
}

int flock(int file, int how) {
    PathOf path(file);
    if (has_locks || !is_watched(path.text))
        return forward("flock", "lock", path.text, -1, file, how);
    errno = ENOLCK;
    return -1;
}
}
