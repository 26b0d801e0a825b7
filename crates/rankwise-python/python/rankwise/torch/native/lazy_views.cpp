// Lets views that are lazily conjugated or negated reach the backend.
//
// The dispatcher hands a backend copies of those. It doesn't know that collectives write, and so
// never copies the results back.

#include <ATen/native/MathBitsFallback.h>
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.hpp"

namespace rankwise {
namespace {

struct Copying final : at::native::MathOpFallback {
    using MathOpFallback::MathOpFallback;
    bool is_bit_set(const at::Tensor& tensor) override { return tensor.key_set().has(key); }
};

bool is_ours(const c10::IValue& argument, c10::DeviceType device) {
    using Pointer = c10::intrusive_ptr<c10d::ProcessGroup>;
    if (!argument.isCustomClass() || argument.type() != c10::getCustomClassType<Pointer>()) {
        return false;
    }
    auto backend = argument.toCustomClass<c10d::ProcessGroup>()->getBackend(device);
    return dynamic_cast<Backend*>(backend.get());
}

template <c10::DispatchKey key>
void dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    auto device = keys.has_backend(c10::BackendComponent::CUDABit) ? at::kCUDA : at::kCPU;
    auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (std::ranges::any_of(arguments, [&](auto& it) { return is_ours(it, device); })) {
        op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
    } else {
        Copying(key, c10::toString(key)).fallback_impl(op, keys, stack);
    }
}

template <c10::DispatchKey key>
void intercept(torch::Library& library) {
    auto& dispatcher = c10::Dispatcher::singleton();
    for (auto& name : dispatcher.getAllOpNames()) {
        if (name.getNamespace() != "c10d" || !name.overload_name.empty()) continue;
        if (dispatcher.findOp(name)->hasKernelForDispatchKey(key)) continue;
        library.impl(name.name.c_str(), torch::CppFunction::makeFromBoxedFunction<dispatch<key>>());
    }
}

}  // namespace

TORCH_LIBRARY_IMPL(c10d, Conjugate, library) { intercept<c10::DispatchKey::Conjugate>(library); }
TORCH_LIBRARY_IMPL(c10d, Negative, library) { intercept<c10::DispatchKey::Negative>(library); }

}  // namespace rankwise
