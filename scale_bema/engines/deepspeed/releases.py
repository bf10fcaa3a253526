from scale_bema.engines.deepspeed import release

__all__ = ["release"]
