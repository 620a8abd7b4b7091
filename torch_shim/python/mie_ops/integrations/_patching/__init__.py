"""What the integrations share: reversible changes to a model, and the checks that make them safe."""
