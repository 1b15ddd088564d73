// A model and its sets of weights: uploaded, folded, swapped in and freed.
#pragma once
#include <mutex>
#include <optional>
#include <set>

#include "queue.h"
#include "safetensors.h"

namespace mlc::host {

using Lock = std::lock_guard<std::mutex>;

// What a commit makes. It never changes.
struct Weights {
  std::vector<Handle> memory;
  Addresses addresses;
};

struct Model {
  void* gpu;
  mlc_allocator allocator;
  const Program lowest = describe(lowest_sizes), highest = describe(highest_sizes);
  const std::vector<Tensor>& constants = highest.tensors[WEIGHT];
  std::mutex staging, listing;
  std::set<Handle> contexts;                     // The event of each, guarded by `listing`.
  std::vector<Handle> staged{constants.size()};  // Guarded by `staging`.
  std::optional<Queue> folding;                  // Kept, because loading kernels stalls all runs.
  std::shared_ptr<const Weights> weights;        // Read and written atomically.

  void* reserve(size_t bytes) {
    void* memory = allocator.allocate(allocator.user, std::max<size_t>(bytes, 16));
    require<MLC_OUT_OF_MEMORY>(memory, "cannot allocate ", bytes, " bytes of device memory");
    if (uintptr_t(memory) % 256) release(memory);
    require(uintptr_t(memory) % 256 == 0, "the allocator's memory is not aligned to 256 bytes");
    return memory;
  }

  void release(void* memory) { allocator.release(allocator.user, memory); }
  Handle allocate(size_t bytes) { return {reserve(bytes), [this](void* it) { release(it); }}; }

  void wait_for_runs() {
    Lock lock(listing);
    for (const Handle& done : contexts) device::wait(done, false);
  }

  Sizes checked_sizes(const mlc_tensor* inputs) const {
    for (size_t i = 0; i < highest.tensors[IN].size(); ++i)
      highest.tensors[IN][i].check_type(inputs[i]);
    return sizes_of(inputs);
  }

  Handle upload(const Tensor& held, const void* row_major) {
    Tensor given = held.row_major();
    std::string from(held.steps.empty() ? 0 : given.bytes, 0), to(from.empty() ? 0 : held.bytes, 0);
    device::copy(from.data(), row_major, from.size());
    for (size_t size = DTYPE_BYTES[held.dtype], i = 0; i < from.size() / size; ++i) {
      Size place = 0;
      for (int dim = 0; dim < held.rank; ++dim)
        place += i / given.strides[dim] % held.shape[dim] * held.strides[dim];
      from.copy(&to[place * size], size, i * size);
    }
    Handle memory = allocate(held.bytes);
    device::copy(memory.get(), to.empty() ? row_major : to.data(), held.bytes);
    return memory;
  }

  void load(const char* path) {
    std::vector<Handle> loaded;
    read_tensors(path, constants, [&](auto& it, auto data) { loaded.push_back(upload(it, data)); });
    Lock lock(staging);
    staged.swap(loaded);
  }

  void set(const mlc_tensor* given, size_t count) {
    Lock lock(staging);
    std::vector<Handle> changed = staged;
    for (; count--; ++given) {
      require(given->name, "a constant's name is a null pointer");
      size_t i = 0;
      while (i < constants.size() && *constants[i].title != given->name) ++i;
      require(i < constants.size(), "the model has no constant '", given->name, "'");
      constants[i].row_major().check(*given);
      changed[i] = upload(constants[i], given->data);
    }
    staged.swap(changed);
  }

  void commit() {
    Lock lock(staging);
    for (size_t i = 0; i < staged.size(); ++i)
      require(bool(staged[i]), "the constant '", constants[i].name, "' is not set");
    // A run lets go of a set once it has queued its work, so the last owner waits for that work.
    auto retire = [this](Weights* old) { wait_for_runs(), delete old; };
    std::shared_ptr<Weights> next(new Weights{staged, {}}, retire);
    for (const Handle& memory : staged) next->addresses[WEIGHT].push_back((char*)memory.get());
    for (const Tensor& x : highest.tensors[FOLDED])
      next->addresses[FOLDED].push_back((char*)next->memory.emplace_back(allocate(x.bytes)).get());
    Handle arena = allocate(highest.init_arena_bytes);
    next->addresses[ARENA] = {(char*)arena.get()};
    Queue& queue = folding ? *folding : folding.emplace(highest.init);
    for (Launch launch : highest.init) {
      Handle turn = queue.take_turn(device::THREAD_STREAM);
      queue.point(launch, next->addresses);
      device::launch(launch, device::THREAD_STREAM);
    }
    queue.wait();
    std::atomic_store<const Weights>(&weights, next);
  }
};

}  // namespace mlc::host
