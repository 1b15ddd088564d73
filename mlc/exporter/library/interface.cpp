// The functions of model.h. No exception leaves them.
#include "context.h"

using namespace mlc::host;
using Pointers = std::initializer_list<const void*>;

struct mlc_model : Model {};
struct mlc_context : Context { using Context::Context; };

static thread_local char last_error[1024];
const char* mlc_last_error() { return last_error; }

// Runs `work` with the model's GPU current, if there is a model, unless a pointer is null.
template <class Work> static mlc_status guarded(Model* model, Pointers pointers, Work work) {
  try {
    for (auto* each : pointers) require(each, "an argument is a null pointer");
    Handle entered = model ? device::enter(model->gpu) : nullptr;
    work();
    return MLC_OK;
  } catch (const Error& error) {
    snprintf(last_error, sizeof last_error, "%s", error.second.c_str());
    return error.first;
  } catch (const std::exception& error) {
    snprintf(last_error, sizeof last_error, "on the host: %s", error.what());
    return dynamic_cast<const std::bad_alloc*>(&error) ? MLC_OUT_OF_MEMORY : MLC_DEVICE_ERROR;
  }
}

template <class Work> static mlc_status in_turn(Context* context, Pointers pointers, Work work) {
  if (!context) return guarded(nullptr, {context}, work);
  Lock lock(context->mutex);
  return guarded(&context->model, pointers, work);
}

mlc_status mlc_model_create(int version, int gpu, const mlc_allocator* given, mlc_model** made) {
  return guarded(nullptr, {made}, [&] {
    require<MLC_UNSUPPORTED>(version == MLC_FORMAT_VERSION, "the caller has format version ",
                             version, ", and the library has ", MLC_FORMAT_VERSION);
    require(!given || (given->allocate && given->release), "the allocator has a null pointer");
    auto model = std::make_unique<mlc_model>();
    model->gpu = device::open(gpu, model->highest.arch);
    model->allocator = given ? *given : device::allocator;
    *made = model.release();
  });
}

mlc_status mlc_model_destroy(mlc_model* model) {
  return guarded(model, {model}, [&] {
    require(model->contexts.empty(), "the model still has a context");
    delete model;
  });
}

mlc_status mlc_model_list(mlc_model* model, int role, size_t* count, mlc_tensor* low,
                          mlc_tensor* high) {
  return guarded(nullptr, {model, count}, [&] {
    require(unsigned(role) <= MLC_CONSTANTS, "there is no role ", role);
    *count = model->highest.tensors[role].size();
    for (auto [to, from] : {std::pair{low, &model->lowest}, {high, &model->highest}})
      for (size_t i = 0; to && i < *count; ++i) {
        const Tensor& tensor = from->tensors[role][i];
        (to[i] = role == MLC_CONSTANTS ? tensor.row_major() : tensor).name = tensor.name;
      }
  });
}

mlc_status mlc_model_shapes(mlc_model* model, mlc_tensor* inputs, mlc_tensor* outputs) {
  return guarded(nullptr, {model, inputs, outputs}, [&] {
    Program program = describe(model->checked_sizes(inputs));
    for (auto [space, given] : {std::pair{IN, inputs}, {OUT, outputs}})
      for (size_t i = 0; i < program.tensors[space].size(); ++i) {
        Tensor& found = program.tensors[space][i];
        if (space == IN) found.check_shape(given[i]);
        found.name = model->highest.tensors[space][i].name, found.data = given[i].data;
        given[i] = found;
      }
  });
}

mlc_status mlc_model_workspace_bytes(mlc_model* model, size_t* bytes) {
  return guarded(nullptr, {model, bytes}, [&] { *bytes = model->highest.arena_bytes; });
}

mlc_status mlc_weights_load(mlc_model* model, const char* path) {
  return guarded(model, {model, path}, [&] { model->load(path); });
}

mlc_status mlc_weights_set(mlc_model* model, const mlc_tensor* constants, size_t count) {
  return guarded(model, {model, constants}, [&] { model->set(constants, count); });
}

mlc_status mlc_weights_commit(mlc_model* model) {
  return guarded(model, {model}, [&] { model->commit(); });
}

mlc_status mlc_context_create(mlc_model* model, void* workspace, size_t bytes, mlc_context** made) {
  return guarded(model, {model, made}, [&] { *made = new mlc_context(*model, workspace, bytes); });
}

mlc_status mlc_context_destroy(mlc_context* context) {
  return guarded(context ? &context->model : nullptr, {context}, [&] { delete context; });
}

mlc_status mlc_context_run(mlc_context* c, const mlc_tensor* in, const mlc_tensor* out, void* on) {
  return in_turn(c, {in, out}, [&] { c->run(in, out, on); });
}

mlc_status mlc_context_wait(mlc_context* context) {
  return in_turn(context, {}, [&] { context->queue.wait(); });
}

mlc_status mlc_context_profile(mlc_context* context, const mlc_tensor* in, const mlc_tensor* out,
                               int runs, const char** json) {
  return in_turn(context, {in, out, json}, [&] { *json = context->profile(in, out, runs); });
}

mlc_status mlc_memory_allocate(mlc_model* model, size_t bytes, void** made) {
  return guarded(model, {model, made}, [&] { *made = model->reserve(bytes); });
}

mlc_status mlc_memory_release(mlc_model* model, void* memory) {
  return guarded(model, {model, memory}, [&] { model->wait_for_runs(), model->release(memory); });
}

mlc_status mlc_memory_copy(mlc_model* model, void* to, const void* from, size_t bytes) {
  return guarded(model, {model, to, from}, [&] { device::copy(to, from, bytes); });
}
