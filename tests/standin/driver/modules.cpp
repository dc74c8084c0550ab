// Loading PTX and launching its kernels. A text is compiled once, by ptx/library.py, into a library
// that is named after its hash and kept beside this one.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <string_view>

#include "driver.h"

namespace standin {
namespace {

std::string quoted(std::string_view word) {
    std::string text = "'";
    for (char letter : word) text += letter == '\'' ? "'\\''" : std::string(1, letter);
    return text + "'";
}

// It is found as this library loads, since its path may be relative.
const std::string& folder = *new std::string([] {
    Dl_info own;
    dladdr(reinterpret_cast<void*>(quoted), &own);
    const std::unique_ptr<char, void (*)(void*)> path(realpath(own.dli_fname, nullptr), free);
    return std::string(path.get(), std::strrchr(path.get(), '/'));
}());

// Null if the translator refuses the text. It then says why on the standard error.
void* open_library(std::string_view ptx) {
    const size_t hash = std::hash<std::string_view>{}(ptx);
    const std::string path = folder + "/kernels/" + std::to_string(hash) + ".so";
    if (access(path.c_str(), R_OK) != 0) {
        FILE* translator = popen((TRANSLATOR " " + quoted(path)).c_str(), "we");
        if (!translator) return nullptr;
        std::fwrite(ptx.data(), 1, ptx.size(), translator);
        pclose(translator);
    }
    // It is never closed, since queued work may outlive its module.
    return dlopen(path.c_str(), RTLD_NOW);
}

const char* replacement = nullptr;

// A launch's copy of its parameters.
class Parameters {
    struct alignas(16) Quad {
        char bytes[16];
    };
    std::vector<Quad> values[MOST_PARAMETERS];

   public:
    unsigned long addresses[MOST_PARAMETERS];

    Parameters(const Kernel& kernel, void** given) {
        for (unsigned n = 0; n < MOST_PARAMETERS && kernel.parameter_bytes[n]; ++n) {
            values[n].resize((kernel.parameter_bytes[n] + sizeof(Quad) - 1) / sizeof(Quad));
            std::memcpy(values[n].data(), given[n], kernel.parameter_bytes[n]);
            addresses[n] = reinterpret_cast<unsigned long>(values[n].data());
        }
    }
};

}  // namespace

EXPORT int standin_compile(const char* ptx) { return open_library(ptx) != nullptr; }

// Every module is then loaded from this text, which the caller keeps alive.
EXPORT void standin_replace_ptx(const char* ptx) { replacement = ptx; }

EXPORT Status cuModuleLoadData(void** module, const char* ptx) {
    *module = open_library(replacement ? replacement : ptx);
    return in_context([&] { return *module ? count_object(1) : INVALID_PTX; });
}

EXPORT Status cuModuleUnload(void*) {
    return in_context([] { return count_object(-1); });
}

EXPORT Status cuModuleGetFunction(void** kernel, void* module, const char* name) {
    *kernel = dlsym(module, (std::string("kernel_") + name).c_str());
    return in_context([&] { return *kernel ? SUCCESS : NOT_FOUND; });
}

EXPORT Status cuLaunchKernel(const Kernel* kernel, unsigned blocks, unsigned grid_y,
                             unsigned grid_z, unsigned threads, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, void* stream, void** given, void**) {
    return in_context([&] {
        if (blocks == 0 || blocks >> 31 || threads == 0 || threads > kernel->most_threads)
            return INVALID_VALUE;
        if (grid_y * grid_z * block_y * block_z != 1 || shared_bytes)
            fail("only plain launches of one dimension are built");
        Work work{[=, parameters = std::make_shared<Parameters>(*kernel, given)] {
            // Each replay of a graph gets another order.
            static uint64_t runs = 0;
            run_grid(*kernel, parameters->addresses, blocks, threads,
                     controls.seed * 1000003 + runs++);
        }};
        work.launches = 1;
        return queue(stream, std::move(work));
    });
}

}  // namespace standin
