"""Turns a sweep's records into tables and figures. Nothing here imports torch.

`load` reads the sweep. `recipe_specs` and `domainbed_specs` describe each of its tables as a `TableSpec`.
`tables.build` makes a `Table` from each description, and `render` writes the tables in a format.
"""
