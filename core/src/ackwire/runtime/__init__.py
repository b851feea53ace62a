"""Runs subscribers. A message's way: driver, desk (ledger and lanes), worker, desk, driver."""
