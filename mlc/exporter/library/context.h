// Runs a model: plainly the first time that it sees some sizes, and from then on as a graph.
#pragma once
#include <list>

#include "weights.h"

namespace mlc::host {

constexpr size_t MOST_PLANS = 64, FLUSHED_BYTES = 256 << 20;

// The launches for one choice of the sizes.
struct Plan : Program {
  Sizes sizes;
  Addresses addresses = {};
  Handle graph = {};
  bool has_run = false;
};

struct Context {
  Model& model;
  std::mutex mutex;
  Queue queue{model.highest.main};
  Handle arena;
  std::map<size_t, Handle> state;                     // The constants that a run updates.
  std::list<Plan> plans;                              // The latest first.
  std::set<std::shared_ptr<const Weights>> captured;  // A caller's graph may use these.
  std::string json;

  Context(Model& model, void* workspace, size_t bytes) : model(model) {
    size_t needed = model.highest.arena_bytes;
    bool fits = bytes >= needed && uintptr_t(workspace) % 256 == 0;
    require(!workspace || (fits && device::can_reach(workspace)), "the workspace must be ", needed,
            " bytes of the GPU's memory, aligned to 256");
    auto weights = std::atomic_load(&model.weights);
    require(bool(weights), "the constants are not set: mlc_weights_commit has yet to succeed");
    arena = workspace ? Handle(workspace, [](void*) {}) : model.allocate(needed);
    for (size_t i = 0; i < model.constants.size(); ++i)
      if (size_t size = model.constants[i].bytes; model.constants[i].is_written)
        device::copy((state[i] = model.allocate(size)).get(), weights->memory[i].get(), size);
    Lock lock(model.listing);
    model.contexts.insert(queue.done);
  }

  ~Context() {
    device::wait(queue.done, false);
    Lock lock(model.listing);
    model.contexts.erase(queue.done);
  }

  Plan& plan_for(const Sizes& sizes) {
    auto found = find_if(plans.begin(), plans.end(), [&](Plan& it) { return it.sizes == sizes; });
    if (found == plans.end()) {
      found = plans.insert(found, {describe(sizes), sizes});
      auto is_empty = [](Launch& launch) { return launch.kernel.blocks <= 0; };
      auto& main = found->main;
      main.erase(std::remove_if(main.begin(), main.end(), is_empty), main.end());
    }
    plans.splice(plans.begin(), plans, found);
    if (plans.size() > MOST_PLANS) plans.pop_back();
    return plans.front();
  }

  // Checks the arguments, and points the launches at them.
  Plan& prepare(const mlc_tensor* in, const mlc_tensor* out, Addresses addresses, bool captures) {
    Plan& plan = plan_for(model.checked_sizes(in));
    addresses[ARENA] = {(char*)arena.get()};
    for (auto& [number, memory] : state) addresses[WEIGHT][number] = (char*)memory.get();
    std::vector<std::pair<char*, const Tensor*>> placed;
    for (auto [space, given] : {std::pair{IN, in}, {OUT, out}})
      for (const Tensor& tensor : plan.tensors[space]) {
        tensor.check(*given);
        addresses[space].push_back((char*)given++->data);
        if (tensor.bytes) placed.push_back({addresses[space].back(), &tensor});
      }
    if (addresses == plan.addresses) return plan;
    for (auto [start, it] : placed) {
      require(uintptr_t(start) % 16 == 0, "'", it->name, "' is not aligned to 16 bytes");
      require(captures || device::can_reach(start), "'", it->name, "' is not in the GPU's memory");
      for (auto [from, other] : placed)
        if (it->is_written && other != it && start < from + other->bytes)
          require(from >= start + it->bytes, "'", it->name, "' overlaps '", other->name, "'");
    }
    plan.addresses = {};
    Handle graph = std::move(plan.graph);  // If an update fails, the graph is made anew.
    for (size_t i = 0; i < plan.main.size(); ++i)
      if (queue.point(plan.main[i], addresses) && graph) device::update(graph, i, plan.main[i]);
    plan.graph = graph, plan.addresses = addresses;
    return plan;
  }

  void run(const mlc_tensor* in, const mlc_tensor* out, void* stream) {
    auto weights = std::atomic_load(&model.weights);
    bool captures = device::is_capturing(stream);
    Plan& plan = prepare(in, out, weights->addresses, captures);
    if (captures) captured.insert(weights);
    if (!captures && std::exchange(plan.has_run, true) && !plan.graph && plan.main.size() > 1)
      plan.graph = device::make_graph(plan.main);
    Handle turn = captures ? nullptr : queue.take_turn(stream);
    if (plan.graph && !captures) return device::replay(plan.graph, stream);
    for (const Launch& launch : plan.main) device::launch(launch, stream);
  }

  const char* profile(const mlc_tensor* in, const mlc_tensor* out, int runs) {
    require(runs > 0, "a profile needs at least one run");
    auto weights = std::atomic_load(&model.weights);
    auto& launches = prepare(in, out, weights->addresses, false).main;
    Handle flushed = model.allocate(FLUSHED_BYTES), turn = queue.take_turn(device::THREAD_STREAM);
    Handle start = device::event(true), end = device::event(true);
    std::vector<std::multiset<float>> times(launches.size());
    for (size_t i = 0; i < runs * launches.size(); ++i) {
      device::clear(flushed.get(), FLUSHED_BYTES);
      device::record(start, device::THREAD_STREAM);
      device::launch(launches[i % launches.size()], device::THREAD_STREAM);
      device::record(end, device::THREAD_STREAM);
      device::wait(end);
      times[i % launches.size()].insert(std::max(device::milliseconds(start, end), 1e-6f));
    }
    json = "[";
    for (size_t i = 0; i < launches.size(); ++i) {
      float ms = *std::next(times[i].begin(), runs / 2);
      const Kernel& kernel = launches[i].kernel;
      json += text(i ? ",\n " : "", R"({"name": ")", kernel.name, R"(", "ms": )", ms,
                   R"(, "calls_per_second": )", 1000 / ms, R"(, "input_bytes": )",
                   kernel.input_bytes, R"(, "output_bytes": )", kernel.output_bytes, "}");
    }
    return (json += "]").c_str();
  }
};

}  // namespace mlc::host
