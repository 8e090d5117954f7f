"""Published methods that CMCL and VAUE are compared with."""
