"""What is to be computed: geometry, memory layout, the epilogue and the options."""
