// What the runtime needs of a device. There is one for the CUDA driver and one for the check mode.
#pragma once
#include "program.h"

namespace mlc::host::device {

using Handle = std::shared_ptr<void>;
inline void* const THREAD_STREAM = reinterpret_cast<void*>(2);  // CU_STREAM_PER_THREAD

void* open(int number, int arch);
Handle enter(void* gpu);  // All that follows needs such a handle to be alive in its thread.

extern const mlc_allocator allocator;
bool can_reach(const void* memory);
void copy(void* to, const void* from, size_t bytes);
void clear(void* memory, size_t bytes);
Handle shared_word();  // In host memory, which kernels can write.

Handle event(bool is_timed);
void record(const Handle& event, void* stream);
void follow(const Handle& event, void* stream);
void wait(const Handle& event, bool may_throw = true);
float milliseconds(const Handle& start, const Handle& end);
bool is_capturing(void* stream);

Handle load(const Kernel& kernel, void* bad_index);
void launch(const Launch& launch, void* stream);
Handle make_graph(const std::vector<Launch>& launches);
void update(const Handle& graph, size_t position, const Launch& launch);
void replay(const Handle& graph, void* stream);

}  // namespace mlc::host::device
