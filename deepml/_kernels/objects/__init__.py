"""Detections matched by COCO's rules, and the objects of label maps."""
