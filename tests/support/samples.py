"""Made-up files in the two shapes that the example trainer reads."""

RATINGS = "user_id,movie_id,rating,timestamp\n7,0111161,9,1\n3,42,7.5,2\n7,42,1,3\n"
BASKETS = """\
InvoiceNo,StockCode,Quantity,CustomerID,Country
1,85123A,6,17850,France
1,71053,6,17850,France
1,POST,1,17850,France
1,71053,2,17850,France
C2,71053,-1,,Spain
3,22633,4,13047,Norway
3,85123A,4,13047,Norway
"""
