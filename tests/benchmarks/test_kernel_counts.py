from benchmarks.kernel_counts import count_kernels

HLO = """HloModule example

%fused (p: bf16[8,4]) -> bf16[8,4] {
  %p = bf16[8,4]{1,0} parameter(0)
  ROOT %ignored = bf16[8,4]{1,0} copy(%p)
}

%body (x: bf16[8,4]) -> bf16[8,4] {
  %x = bf16[8,4]{1,0} parameter(0)
  ROOT %y = bf16[8,4]{1,0} fusion(%x), kind=kLoop, calls=%fused
}

ENTRY %main (a: bf16[8,4]) -> (f32[8], s32[]) {
  %a = bf16[8,4]{1,0} parameter(0)
  %b = bf16[8,4]{1,0} while(%a), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %c = (f32[8]{0}, s32[]) custom-call(%a, %b), custom_call_target="gemm"
}
"""


def test_count_kernels_multiplies_loop_bodies_by_trip_count():
    assert count_kernels(HLO) == (3 + 1, 3 * (64 + 64) + (64 + 64 + 32 + 4))
