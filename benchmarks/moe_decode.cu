// A hand-written int4 mixture-of-experts decode layer at gpt-oss-20b's sizes, for sm_90.
// It is the peer that generated kernels are measured against; gpu_experts.py builds and checks it.
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

constexpr int EXPERTS = 32, TOP = 4, DIM = 2880;
constexpr int CHUNKS = DIM / 64;  // a chunk is 16 rows x 64 columns: one 16-byte load per lane
constexpr int WARPS = 5, STEPS = CHUNKS / WARPS;

__device__ inline void wait_for_producer() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void start_consumer() { asm volatile("griddepcontrol.launch_dependents;"); }

struct Route { int expert; float weight; };

// Every warp repeats the top-k and softmax, which is cheaper than a kernel for them.
__device__ inline Route route(const float* logits, int slot) {
  int lane = threadIdx.x & 31;
  float mine = __ldcg(logits + lane), best = 0, total = 0;
  uint32_t bits = __float_as_uint(mine), key = bits ^ (bits >> 31 ? ~0u : 1u << 31);
  Route chosen{};
#pragma unroll
  for (int i = 0; i < TOP; i++) {
    int winner = __ffs(__ballot_sync(~0u, key == __reduce_max_sync(~0u, key))) - 1;
    float value = __shfl_sync(~0u, mine, winner);
    if (i == 0) best = value;
    float share = __expf(value - best);
    total += share;
    if (i == slot) chosen = {winner, share};
    if (lane == winner) key = 0;
  }
  chosen.weight /= total;
  return chosen;
}

// Sixteen rows of one expert, copied to shared memory by the copy engine.
struct alignas(128) Tile { uint4 words[CHUNKS * 32]; uint2 scales[CHUNKS * 8]; uint64_t arrived; };

__device__ inline uint32_t address(const void* p) { return __cvta_generic_to_shared(p); }

__device__ inline void expect(Tile& t) {
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(address(&t.arrived)) : "memory");
}

__device__ inline void copy(void* to, const void* from, uint32_t bytes, uint64_t* arrived) {
  uint64_t policy;  // weights are read once, so they should not push anything out of L2
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(address(to)), "l"(from), "r"(bytes), "r"(address(arrived)), "l"(policy) : "memory");
}

__device__ inline void fetch(Tile& t, const uint4* w, const uint2* s, size_t tile) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               ::"r"(address(&t.arrived)), "r"(uint32_t(sizeof t.words + sizeof t.scales)) : "memory");
  copy(t.words, w + tile * CHUNKS * 32, sizeof t.words, &t.arrived);
  copy(t.scales, s + tile * CHUNKS * 8, sizeof t.scales, &t.arrived);
}

__device__ inline void await(Tile& t) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again; }"
               ::"r"(address(&t.arrived)) : "memory");
}

// Two nibbles become two halves with one logic op (0x6400 is 1024.0) and one fma.
__device__ inline uint32_t widen(uint32_t word, uint32_t mask, float scale, float shift) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, 0x64006400, 0xea;" : "=r"(bits) : "r"(word), "r"(mask));
  half2 h = __hfma2(*(half2*)&bits, __float2half2_rn(scale), __float2half2_rn(shift));
  return *(uint32_t*)&h;
}

__device__ inline void mma(float (&c)[4], uint32_t w, uint32_t x0, uint32_t x1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(widen(w, 0x000f000f, 1, -1032)), "r"(widen(w, 0x00f000f0, 0.0625f, -72)),
        "r"(widen(w >> 8, 0x000f000f, 1, -1032)), "r"(widen(w >> 8, 0x00f000f0, 0.0625f, -72)),
        "r"(x0), "r"(x1));
}

// Writes this warp's share of the tile's 16 row sums. Scales apply once per group of 32.
__device__ inline void dot(Tile& t, const half* x, int warp, float weight, float* rows) {
  int lane = threadIdx.x & 31;
  const uint4* xs = (const uint4*)x + warp * STEPS * 8 + lane % 4;
  float low = 0, high = 0;
  await(t);
#pragma unroll
  for (int i = 0; i < 2 * STEPS; i++) {
    int chunk = warp * STEPS + i / 2;
    uint4 v = xs[i * 4], w = t.words[chunk * 32 + lane];
    uint2 pairs = t.scales[chunk * 8 + lane / 4];
    uint32_t pair = i % 2 ? pairs.y : pairs.x;
    float c[4] = {};
    mma(c, i % 2 ? w.z : w.x, v.x, v.y);
    mma(c, i % 2 ? w.w : w.y, v.z, v.w);
    float2 scale = __half22float2(*(half2*)&pair);
    low += c[0] * scale.x;
    high += c[2] * scale.y;
  }
  if (lane % 4 == 0) rows[lane / 4] = low * weight, rows[lane / 4 + 8] = high * weight;
}

__global__ void router(const half* x, const half* w, const half* bias, float* logits) {
  __shared__ float part[12];
  bool live = threadIdx.x < DIM / 8;
  uint4 a = live ? ((const uint4*)(w + blockIdx.x * DIM))[threadIdx.x] : uint4{};
  float sum = threadIdx.x ? 0.f : (float)bias[blockIdx.x];
  start_consumer();
  wait_for_producer();
  uint4 b = live ? __ldcg((const uint4*)x + threadIdx.x) : uint4{};
  for (int i = 0; i < 8; i++) sum += (float)((half*)&a)[i] * (float)((half*)&b)[i];
  for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
  if (threadIdx.x % 32 == 0) part[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int i = 1; i < 12; i++) sum += part[i];
    logits[blockIdx.x] = sum;
  }
}

__global__ void __launch_bounds__(32 * WARPS, 8)
gate_up(const half* x, const float* logits, const uint4* w, const uint2* s, const half* bias, half* act) {
  __shared__ float rows[WARPS][16];
  __shared__ Tile t;
  int warp = threadIdx.x / 32, slot = blockIdx.y;
  if (threadIdx.x == 0) expect(t);
  __syncthreads();
  wait_for_producer();
  start_consumer();  // after the wait, so that `down` may read the logits before its own wait
  size_t tile = (size_t)route(logits, slot).expert * (2 * DIM / 16) + blockIdx.x;
  if (threadIdx.x == 0) fetch(t, w, s, tile);
  float2 sum = __half22float2(((const half2*)bias)[tile * 8 + threadIdx.x % 8]);
  dot(t, x, warp, 1, rows[warp]);
  __syncthreads();
  if (threadIdx.x < 8) {
    for (int i = 0; i < WARPS; i++) sum.x += rows[i][2 * threadIdx.x], sum.y += rows[i][2 * threadIdx.x + 1];
    float gate = fminf(sum.x, 7), up = fminf(fmaxf(sum.y, -7), 7);
    act[slot * DIM + blockIdx.x * 8 + threadIdx.x] = gate / (1 + __expf(-1.702f * gate)) * (up + 1);
  }
}

__global__ void __launch_bounds__(32 * WARPS * TOP, 2)
down(const half* x, const half* act, const float* logits, const uint4* w, const uint2* s, const half* bias, half* y) {
  __shared__ float rows[(WARPS + 1) * TOP][16];
  extern __shared__ Tile tiles[];
  int warp = threadIdx.x / 32, slot = warp / WARPS;
  if (threadIdx.x < TOP) expect(tiles[threadIdx.x]);
  __syncthreads();
  start_consumer();
  Route r = route(logits, slot);
  size_t tile = (size_t)r.expert * (DIM / 16) + blockIdx.x;
  // The weights do not depend on gate_up, so they travel while it finishes.
  if (threadIdx.x % (32 * WARPS) == 0) fetch(tiles[slot], w, s, tile);
  if (threadIdx.x % (32 * WARPS) < 16)
    rows[WARPS * TOP + slot][threadIdx.x % 16] = r.weight * (float)bias[tile * 16 + threadIdx.x % 16];
  wait_for_producer();
  dot(tiles[slot], act + slot * DIM, warp % WARPS, r.weight, rows[warp]);
  __syncthreads();
  if (threadIdx.x < 16) {
    float sum = x[blockIdx.x * 16 + threadIdx.x];
    for (int i = 0; i < (WARPS + 1) * TOP; i++) sum += rows[i][threadIdx.x];
    y[blockIdx.x * 16 + threadIdx.x] = sum;
  }
}

template <class... Params, class... Args>
static int launch(void (*kernel)(Params...), dim3 grid, int threads, size_t shared, void* queue, int overlap, Args... args) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
  cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{grid, dim3(threads), shared, (cudaStream_t)queue, &early, (unsigned)overlap};
  return cudaLaunchKernelEx(&config, kernel, (Params)args...);
}

// p: x, router weight, router bias, w1, s1, b1, w2, s2, b2, logits, act, y
extern "C" int layer(void** p, void* queue, int overlap) {
  return launch(router, EXPERTS, 384, 0, queue, overlap, p[0], p[1], p[2], p[9]) |
         launch(gate_up, dim3(2 * DIM / 16, TOP), 32 * WARPS, 0, queue, overlap, p[0], p[9], p[3], p[4], p[5], p[10]) |
         launch(down, DIM / 16, 32 * WARPS * TOP, TOP * sizeof(Tile), queue, overlap, p[0], p[10], p[9], p[6], p[7], p[8], p[11]);
}
