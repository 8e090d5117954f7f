"""Label sheets: from a CSV file, a workbook, Parquet, JSON or a DataFrame to an index of images."""
