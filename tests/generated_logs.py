"""Writes a verbose trtexec log of any size."""

BANNER = "TensorRT.trtexec [TensorRT v8601] # trtexec --onnx=m.onnx --fp16 --verbose\n"
FORMAT = "Half(12,4,2,1)"


def generated_log(layer_count, candidates_per_layer):
    """Each layer's first candidate wins."""
    messages, listing = [], ["Engine Layer Information:"]
    for layer in range(layer_count):
        name, first_id = f"/backbone/stage.{layer}/Conv", 0x1000 * (1 + layer % 50)
        messages += [
            f"*************** Autotuning format combination: {FORMAT} -> {FORMAT} ***************",
            f"--------------- Timing Runner: {name} (CaskConvolution[0x80000009])",
            *(
                f"Tactic Name: sm87_xmma_fprop_implicit_gemm_f16f16_group{layer % 50}_stage{rank} "
                f"Tactic: 0x{first_id + rank:016x} Time: {0.2 + rank / 100:.4f}"
                for rank in range(candidates_per_layer)
            ),
            f">>>>>>>>>>>>>>> Chose Runner Type: CaskConvolution Tactic: 0x{first_id:016x}",
        ]
        tensors = f"t{layer} (Half[1,3,2,2]) -> t{layer + 1} (Half[1,3,2,2])"
        listing.append(f"Layer(CaskConvolution): {name}, Tactic: 0x{first_id:016x}, {tensors}")
    messages += ["Engine generation completed in 3.5 seconds.", "\n".join(listing)]
    body = "".join(f"[03/04/2024-10:00:00] [V] [TRT] {message}\n" for message in messages)
    return f"&&&& RUNNING {BANNER}{body}&&&& PASSED {BANNER}".encode()
