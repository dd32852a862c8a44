// One named wrapper for each PTX instruction that moves data or orders it.
#pragma once

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using int64 = long long;
using Shared = uint32;  // an address in shared memory

constexpr uint32 ALL_LANES = 0xffffffff;

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;

template <bool FIRST, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Conditional = typename Choice<FIRST, A, B>::Type;

constexpr int ceil_divide(int a, int b) { return (a + b - 1) / b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

inline int lane_index() { return threadIdx.x % 32; }
// The shuffle shows the compiler that the value is uniform, which frees vector registers.
inline int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
inline Shared shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Unlike __byte_perm, it spends no instruction on clearing each selector's top bit.
inline uint32 pick_bytes(uint32 low, uint32 high, uint32 selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// Programmatic dependent launch (PDL).

inline void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
inline void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Shared memory.

inline uint32 load_half_word(Shared at) {
  uint32 value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(at));
  return value;
}

inline uint32 load_word(Shared at) {
  uint32 value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(at));
  return value;
}

inline void store_word(Shared at, uint32 value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(at), "r"(value) : "memory");
}

inline uint2 load_two_words(Shared at) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(at));
  return v;
}

inline uint4 load_vector(Shared at) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(at));
  return v;
}

inline void ldmatrix(uint32 (&m)[4], Shared row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row));
}

inline void ldmatrix_transposed(uint32 (&m)[4], Shared row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row));
}

inline void stmatrix(Shared row, const uint32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

inline void stmatrix_transposed(Shared row, uint32 first, uint32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row),
               "r"(first), "r"(second)
               : "memory");
}

inline void synchronize(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// An mbarrier: it counts arrivals and copied bytes, in phases of alternate parity.
struct Barrier {
  uint64 state;

  void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's `cp_async`s so far have landed.
  void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  // This and the next are for a whole warp, and give each lane the same answer.
  bool has_passed(int parity) {
    uint32 done;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2;"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return __all_sync(ALL_LANES, done);
  }
  bool passes_within(int parity, int nanoseconds) {
    uint32 done;
    asm volatile(
        "{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], %2, %3;"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(shared_address(this)), "r"(parity), "r"(nanoseconds)
        : "memory");
    return __all_sync(ALL_LANES, done);
  }
  void wait(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Asynchronous copies from global memory: cp.async, and TMA's bulk copies.

inline void cp_async(Shared to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

inline void cp_async_word(Shared to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

inline void cp_async_or_zero(Shared to, const void* from, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(to),
      "l"(from), "r"(uint32(present))
      : "memory");
}

inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Cache policies, as `createpolicy.fractional` encodes them.
constexpr uint64 EVICT_NORMALLY = 0x1000000000000000;
constexpr uint64 EVICT_FIRST = 0x12f0000000000000;

inline void tma_load(Shared to, const void* from, int bytes, Barrier& done, uint64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(policy)
      : "memory");
}

// The same, to this address and this barrier in both CTAs of a cluster.
inline void tma_load_multicast(Shared to, const void* from, int bytes, Barrier& done,
                               uint64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "h"(uint16(3)), "l"(policy)
      : "memory");
}

inline void tma_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Its 128 bytes are undefined from then on.
inline void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// TMA and wgmma reach memory by another path than loads and stores do: the async proxy.
inline void fence_async_proxy() { asm volatile("fence.proxy.async;" ::: "memory"); }

// Counters in global memory, through which CTAs hand results to each other.

inline void add_releasing(int* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

inline int load_acquiring(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// CTA clusters.

inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

inline Shared in_cta(const void* local, int block) {
  Shared remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(remote)
      : "r"(shared_address(local)), "r"(block));
  return remote;
}

inline int load_from_cta(const int* local, int block) {
  int value;
  asm volatile("ld.shared::cluster.s32 %0, [%1];"
               : "=r"(value)
               : "r"(in_cta(local, block))
               : "memory");
  return value;
}

inline void arrive_in_cta(Barrier& local, int block) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_cta(&local, block))
               : "memory");
}

// Stores a value in another CTA, and counts its 4 bytes on a barrier there.
inline void send_to_cta(int* local, int value, Barrier& done, int block) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.s32 [%0], %1, [%2];" ::"r"(
                   in_cta(local, block)),
               "r"(value), "r"(in_cta(&done, block))
               : "memory");
}

// Ordering wgmma, which runs asynchronously. wgmma.py writes the instructions themselves.

constexpr uint64 SWIZZLED = 1ull << 62;  // in a descriptor: rows of 128 bytes

// An operand in shared memory: core matrices, so many bytes apart along K and across it.
inline uint64 matrix_descriptor(Shared base, int offset, int k_stride, int row_stride) {
  base %= 1 << 18;  // the higher bits name a CTA of the cluster
  return uint64(row_stride / 16) << 32 | ((k_stride / 16 << 16 | base / 16) + offset / 16);
}

// Stops the compiler from moving a register's arithmetic across this point.
inline void keep_here(float& value) { asm volatile("" : "+f"(value)); }
inline void keep_here(uint32& value) { asm volatile("" : "+r"(value)); }
inline void keep_here(int& value) { asm volatile("" : "+r"(value)); }

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int PENDING, class Sum, int COUNT>
inline void wgmma_wait(Sum (&sums)[COUNT]) {
  wgmma_wait<PENDING>();
#pragma unroll
  for (Sum& sum : sums) keep_here(sum);  // they are valid only from here
}

// Moving registers between warpgroups.

template <int REGISTERS>
inline void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
inline void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
