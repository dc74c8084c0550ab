// The product's kernels, unchanged, and a list of them.

#include "device.h"
#include "kernels.cu"

namespace standin {

template <class Parameter>
Parameter parameter_of(void (*)(Parameter));

template <auto function>
constexpr Kernel entry(std::string_view name) {
    using Parameter = decltype(parameter_of(function));
    const auto run = [](const void* parameter) {
        function(*static_cast<const Parameter*>(parameter));
    };
    return {name, sizeof(Parameter), run};
}

#define ENTRY(name) entry<name>(#name)

const Kernel* find_kernel(std::string_view name) {
    static constexpr Kernel KERNELS[] = {
        ENTRY(pull),         ENTRY(count_keys),  ENTRY(list_keys),  ENTRY(check_gradient),
        ENTRY(check_counts), ENTRY(total_tiles), ENTRY(scan_tiles), ENTRY(count_digits),
        ENTRY(place_digits), ENTRY(sum_pieces),  ENTRY(update),
    };
    for (const Kernel& kernel : KERNELS) {
        if (kernel.name == name) return &kernel;
    }
    return nullptr;
}

}  // namespace standin
