// One translation unit, since XLA's header takes much of the time to compile.

#include "append.h"
#include "attention.h"
#include "heads.h"
#include "norm.h"
#include "packed.h"
#include "top_k.h"

XLA_FFI_DEFINE_HANDLER_SYMBOL(ddtree_packed, packed::Multiply,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()  // x
                                  .Arg<ffi::AnyBuffer>()  // weight
                                  .Arg<ffi::AnyBuffer>()  // scales
                                  .Arg<ffi::AnyBuffer>()  // group_scales
                                  .Arg<ffi::AnyBuffer>()  // norm_weight
                                  .Arg<ffi::AnyBuffer>()  // residual
                                  .Arg<ffi::AnyBuffer>()  // chosen
                                  .Arg<ffi::AnyBuffer>()  // live
                                  .Attr<float>("epsilon")
                                  .Attr<float>("offset")
                                  .Attr<bool>("gated")
                                  .Attr<int32_t>("coding")
                                  .Attr<int32_t>("group_size")
                                  .Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(ddtree_norm, norm::Normalise,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()  // x
                                  .Arg<ffi::AnyBuffer>()  // weight
                                  .Attr<float>("epsilon")
                                  .Attr<float>("offset")
                                  .Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(ddtree_heads, heads::Split,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()    // joined
                                  .Arg<ffi::AnyBuffer>()    // cos
                                  .Arg<ffi::AnyBuffer>()    // sin
                                  .Arg<ffi::AnyBuffer>()    // live
                                  .Ret<ffi::AnyBuffer>()    // query
                                  .Ret<ffi::AnyBuffer>()    // keys
                                  .Ret<ffi::AnyBuffer>());  // values

XLA_FFI_DEFINE_HANDLER_SYMBOL(ddtree_attention, attention::AttendAll,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()          // query
                                  .Arg<ffi::AnyBuffer>()          // own_keys
                                  .Arg<ffi::AnyBuffer>()          // own_values
                                  .Arg<ffi::AnyBuffer>()          // keys
                                  .Arg<ffi::AnyBuffer>()          // values
                                  .Arg<ffi::Buffer<ffi::S32>>()   // page_table
                                  .Arg<ffi::Buffer<ffi::S32>>()   // offsets
                                  .Arg<ffi::Buffer<ffi::S32>>()   // counts
                                  .Arg<ffi::Buffer<ffi::S32>>()   // first
                                  .Arg<ffi::Buffer<ffi::S32>>()   // end
                                  .Arg<ffi::Buffer<ffi::PRED>>()  // visible
                                  .Arg<ffi::Buffer<ffi::F32>>()   // sinks
                                  .Attr<float>("scale")
                                  .Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(ddtree_append, append::Append,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::Buffer<ffi::S32>>()  // sources
                                  .Arg<ffi::Buffer<ffi::S32>>()  // pages
                                  .Arg<ffi::Buffer<ffi::S32>>()  // slots
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(ddtree_top_k, top_k::TopK,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::Buffer<ffi::F32>>()  // logits
                                  .Attr<bool>("with_total")
                                  .Ret<ffi::Buffer<ffi::F32>>()    // best
                                  .Ret<ffi::Buffer<ffi::S32>>()    // ids
                                  .Ret<ffi::Buffer<ffi::F32>>());  // totals

static std::atomic<int> pending_interrupts{0};

extern "C" void ddtree_add_interrupts(int count) { pending_interrupts += count; }

static ffi::Error Interrupted(ffi::AnyBuffer, ffi::ResultBuffer<ffi::PRED> answer) {
  *answer->typed_data() = pending_interrupts > 0;
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(ddtree_interrupted, Interrupted,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()  // turn
                                  .Ret<ffi::Buffer<ffi::PRED>>());
