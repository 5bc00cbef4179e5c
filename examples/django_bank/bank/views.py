from django.db import transaction
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from bank.models import Balance, Deposit
from bank.tasks import update_balance
from celery_dlock import Lock


@require_POST
@transaction.atomic
def deposit(request: HttpRequest, account_id: int, cents: int) -> JsonResponse:
    Deposit.objects.create(account_id=account_id, cents=cents)
    update_balance.delay_on_commit(account_id)
    return JsonResponse({"deposited": cents})


@require_POST
def close(request: HttpRequest, account_id: int) -> JsonResponse:
    lock = Lock(f"account:{account_id}")
    if not lock.acquire(timeout=1):
        return JsonResponse({"error": "The account is busy."}, status=409)
    try:
        with transaction.atomic():
            Deposit.objects.filter(account_id=account_id).delete()
            Balance.objects.filter(account_id=account_id).delete()
    finally:
        lock.release()
    return JsonResponse({"closed": account_id})


def balance(request: HttpRequest, account_id: int) -> JsonResponse:
    found = Balance.objects.filter(account_id=account_id).first()
    return JsonResponse({"cents": found.cents if found else 0})


urlpatterns = [
    path("accounts/<int:account_id>", balance),
    path("accounts/<int:account_id>/deposit/<int:cents>", deposit),
    path("accounts/<int:account_id>/close", close),
]
