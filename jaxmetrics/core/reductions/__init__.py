"""Every pass over an array, in the form that suits each back end."""
