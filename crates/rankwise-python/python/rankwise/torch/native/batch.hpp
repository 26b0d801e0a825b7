// Tensors as the library takes them: plain memory, with copies only where their layout needs it.
#pragma once

#include <ATen/ATen.h>
#include <rankwise.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <optional>
#include <vector>

namespace rankwise {

using Tensors = std::vector<at::Tensor>;
using Counts = std::vector<size_t>;

// A collective, less its buffers. Counts are of the tensors' elements, and none mean even blocks.
struct Call {
    rankwise_collective collective;
    const c10d::ReduceOp* op = nullptr;
    int64_t root = 0;
    Counts counts = {}, output_counts = {};
};

struct Bytes {
    void* data = nullptr;
    size_t size = 0;
};

// Our own work on tensors is no step of autograd, and no business of autocast or a dispatch mode.
// So it may write a leaf or an inference tensor.
struct BelowAutograd {
    at::AutoDispatchBelowADInplaceOrView autograd;
    c10::impl::ExcludeDispatchKeyGuard modes{c10::python_ks | c10::autocast_dispatch_keyset};
};

// Calls that are issued as one, and the copies that must follow them. An undefined tensor stands
// for a buffer that only the root has.
class Batch {
  public:
    void in_place(const Call& call, const at::Tensor& tensor);
    // The two may overlap. That costs a copy, unless one is block `rank` of the other.
    void apart(const Call& call, const at::Tensor& input, const at::Tensor& output, int rank);
    // The same where one must have `size` times the elements of the other.
    void whole_and_block(const Call& call, const at::Tensor& input, const at::Tensor& output,
                         int rank, int size);

    // The elements of all `tensors`, end to end.
    static at::Tensor joined(const Tensors& tensors);
    // Room for all `tensors`, end to end, from which they are then filled.
    at::Tensor to_be_split(const Tensors& tensors);
    void copy_later(const at::Tensor& source, const at::Tensor& target);

    Bytes read(const at::Tensor& tensor);
    Bytes write(const at::Tensor& tensor, bool is_read_too);

    c10::ArrayRef<rankwise_call> calls() const { return calls_; }
    c10::ArrayRef<at::Tensor> tensors() const { return tensors_; }
    // The device of all its tensors.
    c10::Device device() const;
    void make_copies() const;

  private:
    void add(const Call& call, at::ScalarType type, Bytes input, Bytes output);
    Bytes keep(const at::Tensor& plain);

    c10::SmallVector<rankwise_call, 1> calls_;
    std::vector<Counts> counts_;
    c10::SmallVector<at::Tensor, 2> tensors_;
    std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

void check_alike(const at::Tensor& first, const at::Tensor& other);

}  // namespace rankwise
