"""Planning on observations that are maps.

Shapes: B observations; N cells, counted along the rows, with F features each (a cell's channels times its pixels);
J cells in a window; K headings; A actions. A node is a cell and a heading, and a choice is a heading and an action.
"""
