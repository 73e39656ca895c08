"""Traffic, for the simulator and for live load alike: named shapes, length distributions and trace files."""
