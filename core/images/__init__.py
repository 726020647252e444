"""Image loading, color conversion, bounding boxes, panel segmentation and tiling."""
