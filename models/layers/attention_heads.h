#pragma once

#include "models/model.h"

namespace strata::models {

// What every kind of attention does with a rank's heads, beside its two kernels.

// Tells the model of them.
void add_attention_heads(const ops::AttentionShape& heads, Model& model);

double attention_flops_per_token(const ops::AttentionShape& heads, int64_t sequence_length);

int64_t key_cache_bytes(const ops::AttentionShape& heads, const BatchShape& shape);

// In generation, follows `attention`: adds its keys and values to the cache, and lets a token that comes
// after cached ones see those too.
void use_key_cache(const UnitContext& context, const ops::Attention& attention);

}  // namespace strata::models
