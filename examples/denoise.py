"""A denoising loop of the Wan 2.1 video transformer, small and with random weights, on an awkward length.

torchrun --standalone --nproc-per-node 2 examples/denoise.py
"""

import torch
import torch.distributed as dist
from diffusers import FlowMatchEulerDiscreteScheduler, WanTransformer3DModel

torch.manual_seed(0)  # the same weights and the same noise on every rank
model = WanTransformer3DModel(num_attention_heads=4, attention_head_dim=24, text_dim=64, ffn_dim=256, num_layers=2)
noise, text = torch.randn(1, 16, 5, 26, 38), torch.randn(1, 77, 64)  # 5 x 13 x 19 tokens


@torch.no_grad()
def denoise():
    scheduler, video = FlowMatchEulerDiscreteScheduler(), noise
    scheduler.set_timesteps(8)
    for time in scheduler.timesteps:
        video = scheduler.step(model(video, time[None], text).sample, time, video).prev_sample
    return video


expected = denoise()
model.compile_repeated_blocks(backend="cp", fullgraph=True, options={"outputs": "sharded", "strict": True})
video = denoise()
if dist.get_rank() == 0:
    print(f"{tuple(video.shape)}, relative error against one device {(video - expected).norm() / expected.norm():.1e}")
torch.testing.assert_close(video, expected, atol=1e-4, rtol=1e-4)
dist.destroy_process_group()
