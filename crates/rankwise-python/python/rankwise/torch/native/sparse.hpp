// The all-reduce of sparse tensors.
#pragma once

#include "group.hpp"

namespace rankwise {

// Each rank gathers all entries and sums them in the same order, and so gets the same bits.
WorkPtr all_reduce_sparse(std::shared_ptr<Group> group, const Tensors& tensors,
                          const c10d::AllreduceOptions& options);

}  // namespace rankwise
