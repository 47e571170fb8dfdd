"""One block behind one gate: rates, draws, options, and the engine that skips or masks."""
