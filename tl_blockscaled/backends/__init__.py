"""Turns a spec into a plan for one GPU. All of it is pure, and none of it imports TileLang."""
