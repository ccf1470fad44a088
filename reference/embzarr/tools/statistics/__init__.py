"""Did training go wrong? Statistics of a checkpoint's values, from one pass in bounded memory."""
