// IndexAppend: quantises each token's key, and stores its codes and its scale in the index cache.
//
// A key is one block of quant.cuh, which eight lanes share.
//
// Compiled in, beside the parameters of Quantizer:
//   Data   the element type of the keys
//   PAGE_SIZE, THREADS
#include "cache/slots.cuh"
#include "fp8/quant.cuh"

struct Params {
  View<const Data, 1> keys;
  View<Fp8, 2> codes;     // [page, row]
  View<float, 1> scales;  // [page]
  Slots slots;
  float least_amax;
  Pdl pdl;
};

using Quant = Quantizer<float, EXACT, BLOCK, VEC, OUT_VEC>;

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    index_append(const __grid_constant__ Params p) {
  const i64 token = u64(thread_index()) / BLOCK_LANES;
  const bool leads = threadIdx.x % BLOCK_LANES == 0;
  begin_kernel(p.pdl);

  // The key does not depend on the slot, so both loads go out together. Spare lanes stay for the shuffles.
  const i64 slot = p.slots.of(token);
  Share<float> values = widen<float>(Quant::load_share(p.keys.row(token < p.slots.count ? token : 0), 0));
  const float scale = Quant::scale_for(fmaxf(lanes_max<BLOCK_LANES>(finite_max(values)), p.least_amax));
  if (!p.slots.accepts(slot, token, leads) || slot < 0) return;

  const u64 page = u64(slot) / PAGE_SIZE, row = u64(slot) % PAGE_SIZE;
  Quant::store_share(p.codes.row(page, row), 0, values, scale);
  if (leads) p.scales.row(page)[row] = scale;
}
