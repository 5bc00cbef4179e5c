from django.db import models


class Deposit(models.Model):
    account_id = models.IntegerField()
    cents = models.IntegerField()


class Balance(models.Model):
    account_id = models.IntegerField(primary_key=True)
    cents = models.IntegerField()
