"""The graph: values, nodes, the Primitive record, a verifier and a printer."""
