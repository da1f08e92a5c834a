"""From a Spec to a Plan: fusion, selection and arena packing."""
