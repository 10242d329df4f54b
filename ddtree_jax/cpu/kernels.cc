// One translation unit, since XLA's header takes most of the time to compile.

#include "attention.h"
#include "product.h"

XLA_FFI_DEFINE_HANDLER_SYMBOL(ddtree_product, product::Multiply,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()   // x
                                  .Arg<ffi::BufferR2<ffi::BF16>>()  // weight
                                  .Ret<ffi::BufferR2<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(ddtree_attention, attention::Attend,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<attention::Array>()        // query
                                  .Arg<attention::Array>()        // own_keys
                                  .Arg<attention::Array>()        // own_values
                                  .Arg<attention::Array>()        // keys
                                  .Arg<attention::Array>()        // values
                                  .Arg<ffi::Buffer<ffi::S32>>()   // first
                                  .Arg<ffi::Buffer<ffi::S32>>()   // end
                                  .Arg<ffi::Buffer<ffi::PRED>>()  // visible
                                  .Ret<attention::Array>());
