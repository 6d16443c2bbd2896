"""Train a GPT or Llama model. Run it with python, torchrun or deepspeed; --help lists the flags."""

from megatron.cli import run

if __name__ == "__main__":
    run("pretrain")
