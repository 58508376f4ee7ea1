"""The places where records are kept, all under one contract."""
