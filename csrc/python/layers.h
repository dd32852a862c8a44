// From the tuples of backends/cpu/fields.py to a decoder's layers, with every size checked.
#pragma once

#include "model/decoder.h"
#include "python/arguments.h"

namespace moefuse {

Norm norm_from(nb::handle value, Index width);

// Adds the layer's rotary embedding to the decoder's, if it is a new one.
DecoderLayer layer_from(nb::handle value, Decoder& decoder, bool batch_invariant);

}  // namespace moefuse
