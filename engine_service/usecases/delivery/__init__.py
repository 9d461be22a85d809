"""Handing engines out: files, manifests, matching and exports."""
