"""TensorRT log text and inspector JSON to a report; pure and streaming."""
