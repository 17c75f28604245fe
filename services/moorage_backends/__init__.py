"""The backends service: offers, the search among them, and the ledger of billed machines."""
