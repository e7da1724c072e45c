"""The Muon and SOAP optimizers, with support for sparse gradients."""
