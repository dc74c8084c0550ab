"""The parts of `BoxPSDataset`."""
