from celery import shared_task

from bank.models import Balance, Deposit
from celery_dlock import LockedTask


@shared_task(base=LockedTask, on_contention="wait", lock_key="account:{account_id}")
def update_balance(account_id: int) -> None:
    cents = sum(deposit.cents for deposit in Deposit.objects.filter(account_id=account_id))
    Balance(account_id, cents).save()
